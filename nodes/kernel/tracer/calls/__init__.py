"""The system calls that only virtual time plays."""
