"""A view turns a session into plain data for one panel, and turns that panel's clicks into calls."""
