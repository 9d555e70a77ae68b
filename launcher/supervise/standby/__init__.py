"""A supervisor's standbys. Only a run that has one loads this."""
