"""The HTML page of `report` and `explain`."""
