# Usage: mice_large.R IN.bin N_COLUMNS M PASSES ANSWER
# IN holds a table of doubles, column after column, with NaN for gaps.
arguments <- commandArgs(TRUE)
cells <- readBin(arguments[1], "double", file.size(arguments[1]) / 8)
cells[is.nan(cells)] <- NA
table <- as.data.frame(matrix(cells, ncol = as.integer(arguments[2])))
rm(cells)
invisible(loadNamespace("mice"))
set.seed(0)
used <- system.time(mice::mice(
  table, m = as.integer(arguments[3]), maxit = as.integer(arguments[4]), printFlag = FALSE
))
writeLines(paste("cpu_seconds:", used[["user.self"]] + used[["sys.self"]]), arguments[5])
