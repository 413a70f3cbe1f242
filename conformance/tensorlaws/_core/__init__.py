"""What all kinds of subject share: laws, cases, their runner, the comparison and the lanes."""
