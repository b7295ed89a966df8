"""Code that runs inside the job, on the job's Python, with the standard library alone."""
