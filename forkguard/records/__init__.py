"""What the shim records, and the directories that hold it."""
