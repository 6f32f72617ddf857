#include <stdio.h>
#include <stdlib.h>

#define EQUAL(actual, expected)                                                                \
    do {                                                                                       \
        long long value = (long long)(actual);                                                 \
        if (value != (long long)(expected)) {                                                  \
            fprintf(stderr, "line %d: %s is %lld, not %s\n", __LINE__, #actual, value, #expected); \
            exit(EXIT_FAILURE);                                                                \
        }                                                                                      \
    } while (0)
