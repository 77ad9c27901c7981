"""What a drafter is trained to do."""
