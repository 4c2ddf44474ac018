# Turns the report's page, with its script, into text inside the command.
set(page_dir ${PROJECT_SOURCE_DIR}/src/report/page)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
             ${page_dir}/page.html ${page_dir}/chart.js ${page_dir}/report.js)
file(READ ${page_dir}/chart.js CHART_SCRIPT)
file(READ ${page_dir}/report.js REPORT_SCRIPT)
file(READ ${page_dir}/page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT ${generated_dir}/report/page.hpp @ONLY
     CONTENT "#pragma once\n\ninline constexpr char kReportPage[] = R\"page(@page@)page\";\n")
