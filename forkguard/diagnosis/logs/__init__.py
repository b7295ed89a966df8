"""`forkguard explain`: turns the logs of a job into findings.

reader/       opens the files, picks the excerpts worth parsing, and sorts their lines by rank
programs/     what launchers, Python and the job itself print
problems/     one module for each problem: its signatures, whom it blames, and its wording
own/          what forkguard printed: tags, labelled lines and data lines
scan          runs every signature over the logs, which gives matches
cause         chooses between the problems' candidates and the account of diagnosis/endings/
explanation   the entry point, which words the findings
"""
