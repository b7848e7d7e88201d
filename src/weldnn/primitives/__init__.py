"""From a problem to a schedule, and from a schedule to steps."""
