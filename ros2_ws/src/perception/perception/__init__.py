"""RGB-D cameras in, safe motion of a Franka arm out."""
