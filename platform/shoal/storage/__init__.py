"""Files on a disk or in a bucket, behind the same few methods."""
