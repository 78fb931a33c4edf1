# Writes the files beside it with R's haven: Rscript make.R
library(haven)
set.seed(1)
n <- 60
age <- round(runif(n, 20, 80))
smokes <- 1 + (runif(n) < age / 100)
table <- tibble::tibble(
  age = age, weight = round(50 + age / 3 + rnorm(n), 1), smokes = smokes,
  town = sample(c("Köln", "Oslo"), n, TRUE), day = as.Date("2024-01-01") + age,
  seen = as.POSIXct("2024-01-01", tz = "UTC") + 3600 * age
)
table$weight[c(2, 9)] <- NA
table$town[4] <- ""
table$day[5] <- NA
table$seen[6] <- NA
attr(table$age, "label") <- "Age in years"
write_xpt(table, "survey.xpt")
suppressWarnings(write_sas(table, "survey.sas7bdat"))

stata <- table
stata$smokes <- labelled(
  replace(smokes, 7:8, c(tagged_na("a"), NA)),
  c(no = 1, yes = 2, refused = tagged_na("a")), label = "Smokes?"
)
write_dta(stata, "survey.dta", label = "A survey")

spss <- table
spss$smokes <- labelled_spss(
  replace(smokes, 7:8, c(9, NA)), c(no = 1, yes = 2, refused = 9), na_values = 9, label = "Smokes?"
)
write_sav(spss, "survey.sav")
