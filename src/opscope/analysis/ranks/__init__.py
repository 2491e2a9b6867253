"""Turn the reports of a job's ranks, each made without the others, into one."""
