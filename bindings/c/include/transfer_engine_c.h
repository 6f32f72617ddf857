/* For programs that were written against Mooncake. */
#include "kvferry.h"
