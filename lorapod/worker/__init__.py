"""What ties the actions to the RunPod SDK."""
