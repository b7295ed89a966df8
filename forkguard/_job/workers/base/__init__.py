"""What every other part of the fork server uses."""
