title: YouCook2's validation clips
source: Zhou et al., as listed in https://github.com/antoine77340/MIL-NCE_HowTo100M
licence: the terms of YouCook2
files:
  - name: validation_youcook.csv
    url: https://raw.githubusercontent.com/antoine77340/MIL-NCE_HowTo100M/b282b1534324b3ac9960eebf89312c9a8a912eec/csv/validation_youcook.csv
    megabytes: 0.23
    sha256: 57d6bdea77c70114cbfad5b057e9500173f14b1c3a0f9c51bd1a716cd504cac1
