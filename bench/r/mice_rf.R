# Usage: mice_rf.R IN.csv OUT.csv M PASSES ANSWER
# IN stacks the simulated tables, numbered by `table`. OUT has M rows for each of IN's:
# table by table, then draw by draw.
arguments <- commandArgs(TRUE)
stacked <- read.csv(arguments[1])
set.seed(0)
completed <- lapply(split(stacked[-1], stacked$table), function(table) {
  table[c("b", "d")] <- lapply(table[c("b", "d")], factor)
  draws <- mice::mice(table, m = as.integer(arguments[3]), maxit = as.integer(arguments[4]),
                      method = "rf", printFlag = FALSE)
  mice::complete(draws, "long")[c("x", "b")]
})
write.csv(do.call(rbind, completed), arguments[2], row.names = FALSE)
