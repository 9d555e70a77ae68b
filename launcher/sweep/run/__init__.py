"""Running a sweep: its arms, the benchmark, and the pause of production."""
