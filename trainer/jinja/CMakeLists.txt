braid_library(jinja NO_TORCH
              SOURCES budget.cpp expression_parser.cpp filters.cpp globals.cpp interpreter.cpp lexer.cpp methods.cpp
                      operators.cpp parser.cpp print.cpp scope.cpp strings.cpp template.cpp tests.cpp text.cpp value.cpp
              DEPENDS braid_support PRIVATE ICU::uc)
