"""Settings, profiles, and the files that hold them."""
