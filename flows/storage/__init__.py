"""The workspace's history in git, DVC and the archive."""
