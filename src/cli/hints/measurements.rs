//! Hints for the errors of the readers of benchmark results and Slurm profiles.
