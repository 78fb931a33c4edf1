# Rscript fill.R PEER MASKED KINDS PASSES FILLED ANSWER
# MASKED and FILLED are CSV without a header; KINDS has a letter a column, c for categorical.
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
table <- read.csv(arguments[2], header = FALSE, na.strings = "nan", colClasses = "numeric")
is_factor <- strsplit(arguments[3], "")[[1]] == "c"
table[is_factor] <- lapply(table[is_factor], factor)
passes <- as.integer(arguments[4])

fill <- switch(peer,
  missForest = {
    loadNamespace("missForest")
    loadNamespace("ranger")
    function() missForest::missForest(table, num.threads = 1)$ximp
  },
  rfImpute = {
    suppressMessages(library(randomForest))
    label <- ncol(table)
    # rfImpute returns the label first.
    function() rfImpute(table[-label], table[[label]], iter = passes)[c(2:label, 1)]
  },
  impute.knn = {
    loadNamespace("impute")
    function() as.data.frame(impute::impute.knn(as.matrix(table), k = 10)$data)
  }
)

set.seed(0)
seconds <- system.time(filled <- fill())[["elapsed"]]
write.table(filled, arguments[5], sep = ",", quote = FALSE, row.names = FALSE, col.names = FALSE)
cat("seconds:", seconds, "\n", file = arguments[6])
