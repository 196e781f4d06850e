"""Frames to tokens: preprocessing, ViT, memory bank and depth unprojection."""
