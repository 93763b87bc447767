from tests.support.projects import project as project
