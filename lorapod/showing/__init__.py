"""What people are shown of a job: its report and its model card."""
