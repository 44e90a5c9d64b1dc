"""Reading recorded demonstrations (.npz files and LeRobot data sets), and video files."""
