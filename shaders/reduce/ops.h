// The kinds of reduction.
#include "../common/interface.h"

BEGIN_FAMILY(reduce);

const uint SUM = 0;
const uint NAN_SUM = 1;
const uint PRODUCT = 2;
const uint MAXIMUM = 3;
const uint MINIMUM = 4;
const uint ANY = 5;
const uint ALL = 6;
const uint COUNT_NONZERO = 7;
const uint VARIANCE = 8;
const uint DEVIATION = 9;
const uint ONE_NORM = 10;
const uint TWO_NORM = 11;
const uint POWER_NORM = 12;
const uint LARGEST_MAGNITUDE = 13;
const uint LEAST_MAGNITUDE = 14;

END_FAMILY;
