"""What lets one run continue another: the identity of a job, and the work left."""
