/* Runs a program's tests, each in a process of its own. */
#include "support.h"

int main(int argc, char **argv)
{
    Suite *suite = suite_create(basename(argv[0]));
    TCase *all = tcase_create("all");
    SRunner *runner = srunner_create(suite);
    int failed;

    tcase_set_timeout(all, 120);
    tcase_add_checked_fixture(all, make_scratch, remove_scratch);
    for (const test_entry *entry = tests; entry->test; entry++)
        tcase_add_loop_test(all, *entry->test, 0, entry->repeats);
    suite_add_tcase(suite, all);
    srunner_run_all(runner, CK_ENV);
    failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
