# Usage: outlier.R IRIS.csv OUT.csv SEED TREES ANSWER
arguments <- commandArgs(TRUE)
table <- read.csv(arguments[1], stringsAsFactors = TRUE)
set.seed(as.integer(arguments[3]))
forest <- randomForest::randomForest(table[1:4], table[[5]], proximity = TRUE,
                                     ntree = as.integer(arguments[4]))
write.csv(data.frame(score = randomForest::outlier(forest)), arguments[2], row.names = FALSE)
