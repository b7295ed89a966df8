"""Seeded fuzzing of our readers, through to every renderer. scripts/fuzz runs it."""
