-- Test data: made-up values, imported, sent and decided on with the first release's commands. Never edit this file.
PRAGMA journal_mode = WAL;
BEGIN TRANSACTION;
CREATE TABLE cache (
	project_id INTEGER NOT NULL, 
	"key" TEXT NOT NULL, 
	content TEXT NOT NULL, 
	CONSTRAINT pk_cache PRIMARY KEY (project_id, "key"), 
	CONSTRAINT fk_cache_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
INSERT INTO "cache" VALUES(1,'notified v9','{"commit":"v9","last_good":"v8","metric_keys":["42504e9624b1c5cd196fddc7b50c8084"],"sent_at":1798282051.5700169}');
INSERT INTO "cache" VALUES(1,'notified v15','{"commit":"v15","last_good":"v14","metric_keys":["bd77b006d13787a4b5b9d66f0faa0cd8"],"sent_at":1798282051.6097145}');
INSERT INTO "cache" VALUES(1,'notified v20','{"commit":"v20","last_good":"v19","metric_keys":["4ed78402fb66e2c0c8983531657110f3"],"sent_at":1798282051.6451068}');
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
INSERT INTO "commits" VALUES(1,1,'v0','','','',NULL,1.79828204933106875415e+09);
INSERT INTO "commits" VALUES(2,1,'v1','','','',NULL,1.79828204933285689358e+09);
INSERT INTO "commits" VALUES(3,1,'v2','','','',NULL,1.79828204933320379252e+09);
INSERT INTO "commits" VALUES(4,1,'v3','','','',NULL,1.79828204933343458174e+09);
INSERT INTO "commits" VALUES(5,1,'v4','','','',NULL,1.79828204933364248271e+09);
INSERT INTO "commits" VALUES(6,1,'v5','','','',NULL,1.79828204933385014528e+09);
INSERT INTO "commits" VALUES(7,1,'v6','','','',NULL,1.79828204933404755595e+09);
INSERT INTO "commits" VALUES(8,1,'v7','','','',NULL,1.7982820493342533112e+09);
INSERT INTO "commits" VALUES(9,1,'v8','','','',NULL,1.79828204933445048334e+09);
INSERT INTO "commits" VALUES(10,1,'v9','','','',NULL,1.7982820493346395492e+09);
INSERT INTO "commits" VALUES(11,1,'v10','','','',NULL,1.79828204933483839036e+09);
INSERT INTO "commits" VALUES(12,1,'v11','','','',NULL,1.79828204933504247667e+09);
INSERT INTO "commits" VALUES(13,1,'v12','','','',NULL,1.79828204933523273464e+09);
INSERT INTO "commits" VALUES(14,1,'v13','','','',NULL,1.79828204933541727062e+09);
INSERT INTO "commits" VALUES(15,1,'v14','','','',NULL,1.79828204933560132977e+09);
INSERT INTO "commits" VALUES(16,1,'v15','','','',NULL,1.79828204933578157426e+09);
INSERT INTO "commits" VALUES(17,1,'v16','','','',NULL,1.7982820493359582424e+09);
INSERT INTO "commits" VALUES(18,1,'v17','','','',NULL,1.79828204933613848689e+09);
INSERT INTO "commits" VALUES(19,1,'v18','','','',NULL,1.79828204933646583563e+09);
INSERT INTO "commits" VALUES(20,1,'v19','','','',NULL,1.79828204933667087561e+09);
INSERT INTO "commits" VALUES(21,1,'v20','','','',NULL,1.79828204933685469632e+09);
CREATE TABLE longwatch_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT longwatch_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "longwatch_version" VALUES('0001');
CREATE TABLE machines (
	id INTEGER NOT NULL, 
	fingerprint TEXT NOT NULL, 
	name TEXT NOT NULL, 
	hardware TEXT NOT NULL, 
	CONSTRAINT pk_machines PRIMARY KEY (id), 
	CONSTRAINT uq_machines UNIQUE (fingerprint)
);
INSERT INTO "machines" VALUES(1,'c75d5fbfa79c0bcd','box','{}');
CREATE TABLE measurements (
	id INTEGER NOT NULL, 
	run_id INTEGER NOT NULL, 
	series_id INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	value DOUBLE, 
	samples BLOB NOT NULL, 
	reason TEXT NOT NULL, 
	details TEXT NOT NULL, 
	CONSTRAINT pk_measurements PRIMARY KEY (id), 
	CONSTRAINT ck_measurements_value CHECK ((status = 'ok') = (value IS NOT NULL)), 
	CONSTRAINT fk_measurements_run_id FOREIGN KEY(run_id) REFERENCES runs (id), 
	CONSTRAINT fk_measurements_series_id FOREIGN KEY(series_id) REFERENCES series (id)
);
INSERT INTO "measurements" VALUES(1,1,1,'ok',100.52,X'','','');
INSERT INTO "measurements" VALUES(2,1,2,'ok',100.58,X'','','');
INSERT INTO "measurements" VALUES(3,1,3,'ok',100.03,X'','','');
INSERT INTO "measurements" VALUES(4,2,1,'ok',99.69,X'','','');
INSERT INTO "measurements" VALUES(5,2,2,'ok',99.56,X'','','');
INSERT INTO "measurements" VALUES(6,2,3,'ok',100.01,X'','','');
INSERT INTO "measurements" VALUES(7,3,1,'ok',99.59,X'','','');
INSERT INTO "measurements" VALUES(8,3,2,'ok',99.43,X'','','');
INSERT INTO "measurements" VALUES(9,3,3,'ok',100.08,X'','','');
INSERT INTO "measurements" VALUES(10,4,1,'ok',100.05,X'','','');
INSERT INTO "measurements" VALUES(11,4,2,'ok',100.22,X'','','');
INSERT INTO "measurements" VALUES(12,4,3,'ok',99.63,X'','','');
INSERT INTO "measurements" VALUES(13,5,1,'ok',100.0,X'','','');
INSERT INTO "measurements" VALUES(14,5,2,'ok',99.97,X'','','');
INSERT INTO "measurements" VALUES(15,5,3,'ok',99.4,X'','','');
INSERT INTO "measurements" VALUES(16,6,1,'ok',100.22,X'','','');
INSERT INTO "measurements" VALUES(17,6,2,'ok',100.13,X'','','');
INSERT INTO "measurements" VALUES(18,6,3,'ok',100.96,X'','','');
INSERT INTO "measurements" VALUES(19,7,1,'ok',100.08,X'','','');
INSERT INTO "measurements" VALUES(20,7,2,'ok',99.94,X'','','');
INSERT INTO "measurements" VALUES(21,7,3,'ok',100.49,X'','','');
INSERT INTO "measurements" VALUES(22,8,1,'ok',100.08,X'','','');
INSERT INTO "measurements" VALUES(23,8,2,'ok',100.36,X'','','');
INSERT INTO "measurements" VALUES(24,8,3,'ok',99.85,X'','','');
INSERT INTO "measurements" VALUES(25,9,1,'ok',100.09,X'','','');
INSERT INTO "measurements" VALUES(26,9,2,'ok',130.53,X'','','');
INSERT INTO "measurements" VALUES(27,9,3,'ok',100.28,X'','','');
INSERT INTO "measurements" VALUES(28,10,1,'ok',100.05,X'','','');
INSERT INTO "measurements" VALUES(29,10,2,'ok',194.16,X'','','');
INSERT INTO "measurements" VALUES(30,10,3,'ok',100.18,X'','','');
INSERT INTO "measurements" VALUES(31,11,1,'ok',100.03,X'','','');
INSERT INTO "measurements" VALUES(32,11,2,'ok',195.56,X'','','');
INSERT INTO "measurements" VALUES(33,11,3,'ok',100.09,X'','','');
INSERT INTO "measurements" VALUES(34,12,1,'ok',100.44,X'','','');
INSERT INTO "measurements" VALUES(35,12,2,'ok',194.96,X'','','');
INSERT INTO "measurements" VALUES(36,12,3,'ok',100.08,X'','','');
INSERT INTO "measurements" VALUES(37,13,1,'ok',100.27,X'','','');
INSERT INTO "measurements" VALUES(38,13,2,'ok',194.15,X'','','');
INSERT INTO "measurements" VALUES(39,13,3,'ok',99.84,X'','','');
INSERT INTO "measurements" VALUES(40,14,1,'ok',99.8,X'','','');
INSERT INTO "measurements" VALUES(41,14,2,'ok',196.54,X'','','');
INSERT INTO "measurements" VALUES(42,14,3,'ok',99.96,X'','','');
INSERT INTO "measurements" VALUES(43,15,1,'ok',100.26,X'','','');
INSERT INTO "measurements" VALUES(44,15,2,'ok',195.48,X'','','');
INSERT INTO "measurements" VALUES(45,15,3,'ok',99.89,X'','','');
INSERT INTO "measurements" VALUES(46,16,1,'ok',99.38,X'','','');
INSERT INTO "measurements" VALUES(47,16,2,'ok',195.75,X'','','');
INSERT INTO "measurements" VALUES(48,16,3,'ok',199.67,X'','','');
INSERT INTO "measurements" VALUES(49,17,1,'ok',100.29,X'','','');
INSERT INTO "measurements" VALUES(50,17,2,'ok',193.98,X'','','');
INSERT INTO "measurements" VALUES(51,17,3,'ok',199.65,X'','','');
INSERT INTO "measurements" VALUES(52,18,1,'ok',100.5,X'','','');
INSERT INTO "measurements" VALUES(53,18,2,'ok',196.12,X'','','');
INSERT INTO "measurements" VALUES(54,18,3,'ok',198.96,X'','','');
INSERT INTO "measurements" VALUES(55,19,1,'ok',99.47,X'','','');
INSERT INTO "measurements" VALUES(56,19,2,'ok',194.97,X'','','');
INSERT INTO "measurements" VALUES(57,19,3,'ok',200.58,X'','','');
INSERT INTO "measurements" VALUES(58,20,1,'ok',100.06,X'','','');
INSERT INTO "measurements" VALUES(59,20,2,'ok',195.24,X'','','');
INSERT INTO "measurements" VALUES(60,20,3,'ok',199.21,X'','','');
INSERT INTO "measurements" VALUES(61,21,1,'ok',115.27,X'','','');
INSERT INTO "measurements" VALUES(62,21,2,'ok',195.87,X'','','');
INSERT INTO "measurements" VALUES(63,21,3,'ok',199.65,X'','','');
CREATE TABLE projects (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	tip TEXT, 
	CONSTRAINT pk_projects PRIMARY KEY (id), 
	CONSTRAINT uq_projects UNIQUE (name)
);
INSERT INTO "projects" VALUES(1,'test-data',NULL);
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
INSERT INTO "runs" VALUES(1,1,1,1,'3bce21ddef3e4f472fee613600390e25','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933196449284e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(2,1,2,1,'6638acf7d4f1f91d85bf7003bb67c46a','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933301663394e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(3,1,3,1,'1a11abd30d8a1eeb9b060bc47ba60b82','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933328771597e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(4,1,4,1,'9e3daeb29c0b94ea9de55ca55415959e','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933351063722e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(5,1,5,1,'b5e2831e6650f87d4bd5952da840e245','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.7982820493337128162e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(6,1,6,1,'74ceded62f12c89dea47fff942fc9a35','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933392095561e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(7,1,7,1,'d86cae5dc3a6336da1fd334ac5a726de','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933411455153e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(8,1,8,1,'91f5d1077144267ce2ac43fbe3cf303f','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933432292942e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(9,1,9,1,'45d428433411871f7520582ef6138c10','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933451580999e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(10,1,10,1,'f43c54525edfcaec8c42b98f88fe9b7c','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933470678326e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(11,1,11,1,'ef4b7ad334e1ee2df2174ebba4e768d9','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933491373057e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(12,1,12,1,'468bd6ac509710f9dac886a494f6416c','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933511042592e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(13,1,13,1,'9f401a439ed8e07aded782a54f5a04c1','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933529734615e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(14,1,14,1,'d18d6d7662aaa7b1c0a48c06a41a0a23','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933548235896e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(15,1,15,1,'120394126eb5c0751ffe5d35900436d8','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933566427226e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(16,1,16,1,'5de234a0b27a8ddf762beda67523e5ac','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933584356308e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(17,1,17,1,'fbe9b3d1799aa8288778c92819e7ed1f','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933602142333e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(18,1,18,1,'b4eb617c138ec70fa6d038a89471dd7c','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933619952205e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(19,1,19,1,'1c3524b4ffc7afd266aac6be51be1f53','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933654022218e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(20,1,20,1,'5e748f208b00c04a88e728edda83000c','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.79828204933673596382e+09,'{}','{}','[]');
INSERT INTO "runs" VALUES(21,1,21,1,'cdfb4780b399a1c9024e38c4dc53296e','','','csv','complete','','','','',NULL,0,0,NULL,NULL,1.7982820493369190693e+09,'{}','{}','[]');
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
INSERT INTO "series" VALUES(1,1,1,'','4ed78402fb66e2c0c8983531657110f3','newest','{}','','seconds','latency','','',0,1);
INSERT INTO "series" VALUES(2,1,1,'','42504e9624b1c5cd196fddc7b50c8084','twice','{}','','seconds','latency','','',0,1);
INSERT INTO "series" VALUES(3,1,1,'','bd77b006d13787a4b5b9d66f0faa0cd8','sent','{}','','seconds','latency','','',0,1);
CREATE TABLE triage (
	id INTEGER NOT NULL, 
	project_id INTEGER NOT NULL, 
	commit_hash TEXT NOT NULL, 
	last_good_hash TEXT NOT NULL, 
	series_ids TEXT NOT NULL, 
	note TEXT NOT NULL, 
	accepted BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_triage PRIMARY KEY (id), 
	CONSTRAINT fk_triage_project_id FOREIGN KEY(project_id) REFERENCES projects (id)
);
INSERT INTO "triage" VALUES(1,1,'v9','v8','[2]','Made-up note',1,1.7982820526474330425e+09);
INSERT INTO "triage" VALUES(2,1,'v20','v19','[1]','Only 15%',1,1.79828205347602891918e+09);
INSERT INTO "triage" VALUES(3,1,'v15','v14','[3]','First thought',1,1.79828205427751898763e+09);
INSERT INTO "triage" VALUES(4,1,'v15','v14','[3]','Second thought',0,1798282055.32164);
CREATE INDEX ix_runs_commit ON runs (commit_id);
CREATE INDEX ix_measurements_run ON measurements (run_id);
CREATE INDEX ix_measurements_series ON measurements (series_id, run_id, value);
COMMIT;
