"""Messages of other programs that are no problem themselves, but say how the job went."""
