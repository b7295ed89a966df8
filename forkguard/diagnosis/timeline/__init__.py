"""The timeline and the process tree of the HTML report."""
