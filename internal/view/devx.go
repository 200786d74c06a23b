package view

const devxErrors = "errors of QPs made through DEVX may not be counted"

// DEVXNote follows a listing of QPs or of failures that is about an mlx5.
const DEVXNote = "this may not be all: on mlx5, QPs that are made through DEVX, as UCX makes them, cannot be seen, " +
	"and their errors may not be counted; top shows their traffic"
