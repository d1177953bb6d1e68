"""Discovery of source files, local or on S3."""
