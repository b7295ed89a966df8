"""The shim's record files: their types and readers, and the run directories that hold them."""
