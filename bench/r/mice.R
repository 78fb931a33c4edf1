# Usage: mice.R IN.csv KINDS METHOD M OUT.txt ANSWER
# IN stacks tables of numbers, numbered by its first column. KINDS has "c" for each column of
# category codes. OUT gets the gaps' values: by table, then draw, then column, then row.
arguments <- commandArgs(TRUE)
stacked <- read.csv(arguments[1])
coded <- strsplit(arguments[2], "")[[1]] == "c"
invisible(loadNamespace("mice"))
set.seed(0)
seconds <- 0
drawn <- lapply(split(stacked[-1], stacked[[1]]), function(table) {
  gaps <- is.na(table)
  table[coded] <- lapply(table[coded], factor)
  passes <- if (sum(colSums(gaps) > 0) > 1) 5 else 1
  # By default mice leaves the gaps of a collinear column empty.
  used <- system.time(draws <- suppressWarnings(mice::mice(
    table, m = as.integer(arguments[4]), maxit = passes, method = arguments[3],
    printFlag = FALSE, remove.collinear = FALSE
  )))
  seconds <<- seconds + used[["user.self"]] + used[["sys.self"]]
  lapply(mice::complete(draws, "all"), function(one) {
    one[coded] <- lapply(one[coded], function(column) as.numeric(as.character(column)))
    as.matrix(one)[gaps]
  })
})
writeLines(format(unlist(drawn, use.names = FALSE), digits = 17), arguments[5])
writeLines(paste("cpu_seconds:", seconds), arguments[6])
