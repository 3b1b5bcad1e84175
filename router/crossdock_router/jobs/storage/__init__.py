"""What is stored about jobs and files, in the blob store and in Redis."""
