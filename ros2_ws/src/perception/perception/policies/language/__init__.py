"""Decides whether an English sentence means a trained task. Independent of any policy network."""
