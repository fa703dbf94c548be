"""Speed ladders: for each family, the steps from the obvious kernel to the shipped one."""
