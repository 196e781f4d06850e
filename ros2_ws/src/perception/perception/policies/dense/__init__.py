"""The dense policy: one network from 3D tokens to 6-DoF action chunks."""
