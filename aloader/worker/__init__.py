"""The worker's side: receiving a job, reading its samples and collating them."""
