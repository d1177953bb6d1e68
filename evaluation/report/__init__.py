"""A self-contained HTML report on a version, for its approver."""
