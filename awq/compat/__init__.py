"""What programs written for AutoAWQ need. The core imports none of it."""
