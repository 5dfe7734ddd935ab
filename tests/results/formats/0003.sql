-- Test data: the made-up values of 0002.sql, upgraded to format 0003, with a proof. Never edit this file.
PRAGMA journal_mode = WAL;
BEGIN TRANSACTION;
CREATE TABLE cache (
	project_id INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	content TEXT NOT NULL,
	CONSTRAINT pk_cache PRIMARY KEY (project_id, "key"),
	CONSTRAINT fk_cache_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
INSERT INTO "cache" VALUES(1,'notified 1b6453892473a467d07372d45eb05abc2031647a 1798282662.2773087','{"commit":"1b6453892473a467d07372d45eb05abc2031647a","last_good":"1b6453892473a467d07372d45eb05abc2031647a","metric_keys":[],"sent_at":1798282662.2773087,"sizes":[["75dcf78c5468c1ae 92317d1e5aab4af6e0106740f71f5703 checkout-py3.11","failure",null,null,null]]}');
CREATE TABLE commits (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	hash TEXT NOT NULL,
	subject TEXT NOT NULL,
	parents TEXT NOT NULL,
	url TEXT NOT NULL,
	date DOUBLE,
	recorded_at DOUBLE NOT NULL,
	CONSTRAINT pk_commits PRIMARY KEY (id),
	CONSTRAINT uq_commits UNIQUE (project_id, hash),
	CONSTRAINT fk_commits_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
INSERT INTO "commits" VALUES(1,1,'b6589fc6ab0dc82cf12099d1c2d40ab994e8410c','Made-up change 0','','https://example.com/commit/0',1577836800.0,1.79820917287636971478e+09);
INSERT INTO "commits" VALUES(2,1,'356a192b7913b04c54574d18c28d46e6395428ab','Made-up change 1','b6589fc6ab0dc82cf12099d1c2d40ab994e8410c','https://example.com/commit/1',1577923200.0,1.79820917287690758704e+09);
INSERT INTO "commits" VALUES(3,1,'da4b9237bacccdf19c0760cab7aec4a8359010b0','Made-up change 2: naïve ''quotes''','356a192b7913b04c54574d18c28d46e6395428ab','https://example.com/commit/2',1578009600.0,1.79820917287693119055e+09);
INSERT INTO "commits" VALUES(4,1,'77de68daecd823babbb58edb1c8e14d7106e83bb','Made-up change 3','da4b9237bacccdf19c0760cab7aec4a8359010b0','https://example.com/commit/3',1578096000.0,1.79820917287695312501e+09);
INSERT INTO "commits" VALUES(5,1,'1b6453892473a467d07372d45eb05abc2031647a','Made-up change 4','77de68daecd823babbb58edb1c8e14d7106e83bb','https://example.com/commit/4',1578182400.0,1.79820917287699103348e+09);
INSERT INTO "commits" VALUES(6,2,'v1.0','','','',NULL,1.79820917295188450815e+09);
CREATE TABLE longwatch_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT longwatch_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "longwatch_version" VALUES('0003');
CREATE TABLE machines (
	id INTEGER NOT NULL,
	fingerprint TEXT NOT NULL,
	name TEXT NOT NULL,
	hardware TEXT NOT NULL,
	CONSTRAINT pk_machines PRIMARY KEY (id),
	CONSTRAINT uq_machines UNIQUE (fingerprint)
);
INSERT INTO "machines" VALUES(1,'75dcf78c5468c1ae','box','{"cpu":"Zen 1","cores":2}');
INSERT INTO "machines" VALUES(2,'93a321d03f6b3454','elsewhere','{}');
CREATE TABLE measurements (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	series_id INTEGER NOT NULL,
	status TEXT NOT NULL,
	value DOUBLE,
	samples BLOB NOT NULL,
	reason TEXT NOT NULL,
	details TEXT NOT NULL, disturbed BOOLEAN DEFAULT 0 NOT NULL,
	CONSTRAINT pk_measurements PRIMARY KEY (id),
	CONSTRAINT ck_measurements_value CHECK ((status = 'ok') = (value IS NOT NULL)),
	CONSTRAINT fk_measurements_run_id FOREIGN KEY(run_id) REFERENCES runs (id),
	CONSTRAINT fk_measurements_series_id FOREIGN KEY(series_id) REFERENCES series (id)
);
INSERT INTO "measurements" VALUES(1,1,1,'ok',0.5,X'000000000000E03F000000000000D03F000000000000E83F','','',0);
INSERT INTO "measurements" VALUES(2,1,2,'ok',4.0,X'','','',0);
INSERT INTO "measurements" VALUES(3,2,1,'ok',0.5,X'000000000000E03F000000000000D03F000000000000E83F','','',0);
INSERT INTO "measurements" VALUES(4,2,2,'ok',5.0,X'','','',0);
INSERT INTO "measurements" VALUES(5,3,1,'ok',0.5,X'000000000000E03F000000000000D03F000000000000E83F','','',0);
INSERT INTO "measurements" VALUES(6,3,2,'ok',5.0,X'','','',0);
INSERT INTO "measurements" VALUES(7,4,3,'failed',NULL,X'','killed by SIGKILL
last words','',0);
INSERT INTO "measurements" VALUES(8,4,4,'ok',0.125,X'','','',0);
INSERT INTO "measurements" VALUES(9,4,1,'skipped',NULL,X'','no GPU','',0);
INSERT INTO "measurements" VALUES(10,5,1,'ok',9.0,X'','','',0);
INSERT INTO "measurements" VALUES(11,6,5,'ok',100.0,X'','','{"seed":1}',0);
CREATE TABLE projects (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	tip TEXT, tip_at DOUBLE, branch TEXT, past_tips TEXT,
	CONSTRAINT pk_projects PRIMARY KEY (id),
	CONSTRAINT uq_projects UNIQUE (name)
);
INSERT INTO "projects" VALUES(1,'test-data','1b6453892473a467d07372d45eb05abc2031647a',NULL,NULL,NULL);
INSERT INTO "projects" VALUES(2,'other-test-data',NULL,NULL,NULL,NULL);
CREATE TABLE proofs (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	series_id INTEGER NOT NULL,
	base TEXT NOT NULL,
	head TEXT NOT NULL,
	verdict TEXT NOT NULL,
	note TEXT NOT NULL,
	hotspots TEXT NOT NULL,
	base_value DOUBLE,
	head_value DOUBLE,
	ratio DOUBLE,
	low DOUBLE,
	high DOUBLE,
	threshold DOUBLE NOT NULL,
	created_at DOUBLE NOT NULL,
	is_failure BOOLEAN NOT NULL,
	is_narrowed BOOLEAN NOT NULL,
	CONSTRAINT pk_proofs PRIMARY KEY (id),
	CONSTRAINT fk_proofs_project_id FOREIGN KEY(project_id) REFERENCES projects (id),
	CONSTRAINT fk_proofs_series_id FOREIGN KEY(series_id) REFERENCES series (id)
);
INSERT INTO "proofs" VALUES(1,1,2,'b6589fc6ab0dc82cf12099d1c2d40ab994e8410c','da4b9237bacccdf19c0760cab7aec4a8359010b0','confirmed','','',4.0,5.0,1.25,NULL,NULL,0.0,1798243200.0,0,1);
CREATE TABLE runs (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	commit_id INTEGER NOT NULL,
	machine_id INTEGER NOT NULL,
	"key" TEXT NOT NULL,
	batch TEXT NOT NULL,
	environment TEXT NOT NULL,
	source TEXT NOT NULL,
	status TEXT NOT NULL,
	host TEXT NOT NULL,
	profile TEXT NOT NULL,
	jobs TEXT NOT NULL,
	shard TEXT NOT NULL,
	pid INTEGER,
	dirty BOOLEAN NOT NULL,
	working_tree BOOLEAN NOT NULL,
	started_at DOUBLE,
	finished_at DOUBLE,
	updated_at DOUBLE NOT NULL,
	packages TEXT NOT NULL,
	details TEXT NOT NULL,
	planned TEXT NOT NULL,
	CONSTRAINT pk_runs PRIMARY KEY (id),
	CONSTRAINT uq_runs UNIQUE (project_id, "key"),
	CONSTRAINT fk_runs_project_id FOREIGN KEY(project_id) REFERENCES projects (id),
	CONSTRAINT fk_runs_commit_id FOREIGN KEY(commit_id) REFERENCES commits (id),
	CONSTRAINT fk_runs_machine_id FOREIGN KEY(machine_id) REFERENCES machines (id)
);
INSERT INTO "runs" VALUES(1,1,1,1,'run 1','batch','checkout-py3.11','asv','complete','test-host','smoke','0-2','1/2',NULL,0,0,1577840400.0,1577844000.0,1.79820917289116120343e+09,'{"torch":"2.11"}','{"threads":2}','[["suite",{"context_length":128}]]');
INSERT INTO "runs" VALUES(2,1,3,1,'run 2','batch','checkout-py3.11','asv','complete','test-host','smoke','0-2','1/2',NULL,1,0,1578013200.0,1578016800.0,1.79820917290497684476e+09,'{"torch":"2.11"}','{"threads":2}','[["suite",{"context_length":128}]]');
INSERT INTO "runs" VALUES(3,1,4,1,'run 3','batch','checkout-py3.11','asv','complete','test-host','smoke','0-2','1/2',NULL,0,0,1578099600.0,1578103200.0,1.7982091729162094593e+09,'{"torch":"2.11"}','{"threads":2}','[["suite",{"context_length":128}]]');
INSERT INTO "runs" VALUES(4,1,5,1,'run 4','','checkout-py3.11','asv','incomplete','','','','',NULL,0,0,1578186000.0,NULL,1.79820917292748284335e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(5,1,5,1,'run 5','','checkout-py3.11','asv','complete','','','','',NULL,0,1,1578189600.0,NULL,1.79820917293720030781e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(6,2,6,2,'run 1','','','import','complete','','','','',NULL,0,0,NULL,NULL,1.79820917295469880105e+09,'{}','{}','[]');
CREATE TABLE series (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	machine_id INTEGER NOT NULL,
	environment TEXT NOT NULL,
	"key" TEXT NOT NULL,
	benchmark TEXT NOT NULL,
	params TEXT NOT NULL,
	version TEXT NOT NULL,
	unit TEXT NOT NULL,
	kind TEXT NOT NULL,
	suite TEXT NOT NULL,
	name TEXT NOT NULL,
	higher_is_better BOOLEAN NOT NULL,
	revision INTEGER NOT NULL,
	CONSTRAINT pk_series PRIMARY KEY (id),
	CONSTRAINT uq_series UNIQUE (project_id, machine_id, environment, "key"),
	CONSTRAINT fk_series_project_id FOREIGN KEY(project_id) REFERENCES projects (id),
	CONSTRAINT fk_series_machine_id FOREIGN KEY(machine_id) REFERENCES machines (id)
);
INSERT INTO "series" VALUES(1,1,1,'checkout-py3.11','a8e17205b6cb69df8f394e942b73343f','suite.ttft','{"context_length":128}','1','seconds','latency','suite','ttft',0,5);
INSERT INTO "series" VALUES(2,1,1,'checkout-py3.11','b43912222cd784057cb3aa246e626294','suite.steps','{"context_length":128}','','count','counter','suite','steps',0,3);
INSERT INTO "series" VALUES(3,1,1,'checkout-py3.11','92317d1e5aab4af6e0106740f71f5703','suite.peak_memory','{"context_length":512}','','bytes','memory','suite','peak_memory',0,1);
INSERT INTO "series" VALUES(4,1,1,'checkout-py3.11','65626d306526df8b5df50e0b13a98bb9','probe.matmul','{}','','seconds','probe','probe','matmul',0,1);
INSERT INTO "series" VALUES(5,2,2,'','c71be76beb7829ea8df49821ba218543','rate','{}','','tokens/s','throughput','','',1,1);
CREATE TABLE triage (
	id INTEGER NOT NULL,
	project_id INTEGER NOT NULL,
	commit_hash TEXT NOT NULL,
	last_good_hash TEXT NOT NULL,
	series_ids TEXT NOT NULL,
	note TEXT NOT NULL,
	accepted BOOLEAN NOT NULL,
	created_at DOUBLE NOT NULL, sizes TEXT,
	CONSTRAINT pk_triage PRIMARY KEY (id),
	CONSTRAINT fk_triage_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
INSERT INTO "triage" VALUES(1,1,'da4b9237bacccdf19c0760cab7aec4a8359010b0','b6589fc6ab0dc82cf12099d1c2d40ab994e8410c','[2]','Made-up note',1,1.79820917323029494288e+09,NULL);
INSERT INTO "triage" VALUES(2,1,'da4b9237bacccdf19c0760cab7aec4a8359010b0','b6589fc6ab0dc82cf12099d1c2d40ab994e8410c','[2]','Another made-up note',1,1798282662.249,'[[2,"counter",4.0,5.0,null]]');
CREATE INDEX ix_runs_commit ON runs (commit_id);
CREATE INDEX ix_measurements_run ON measurements (run_id);
CREATE INDEX ix_measurements_series ON measurements (series_id, run_id, value);
CREATE INDEX ix_measurements_disturbed ON measurements (series_id, run_id) WHERE disturbed;
COMMIT;
