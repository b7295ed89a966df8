"""A fork that may corrupt registered memory. Only forkguard's own message shows it."""

from forkguard.catalogue.terms import why
from forkguard.diagnosis.logs.candidates import SURVIVED, LogProblem

_LINE = why("The job's results may be wrong.", SURVIVED, "cured refused")
PROBLEM = LogProblem(lines=[_LINE])
