"""The queues that a QP works with: its send and receive queues, SRQs and CQs."""
