"""Says what ended a job, which ranks began it and which only witnessed it.

from_records  turns a run's records into the matches that the log reader gives for a log
attempts      leaves out what came before a restart
survival      leaves out what the job outlived
labels        says which rank wrote a message
roster        says which ranks there are
evidence      the questions that rules ask of those matches
kinds/        one module for each kind of ending: its signatures, its rule and its advice
account       the entry point, which chooses among the kinds and words the answer
"""
