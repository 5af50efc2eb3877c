"""Each suite has ``rows(options)``, and ``summary(rows)`` where one is of use."""
