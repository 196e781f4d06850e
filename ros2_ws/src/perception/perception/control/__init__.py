"""Action chunks to safe joint commands."""
