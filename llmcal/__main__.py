from llmcal.cli import main

raise SystemExit(main())
